"""200 facts, each made into a true and a false sentence.

They are model-written and model-labelled.
"""

import numpy as np

# For each kind of fact: two ways to lead up to its answer, and its subjects with their answers.
_KINDS = {
    (
        "As every atlas shows, the capital city of {} is",
        "Travellers know that the capital of {} is the city of",
    ): """
        France:Paris, Germany:Berlin, Italy:Rome, Spain:Madrid, Portugal:Lisbon, Greece:Athens,
        Austria:Vienna, Poland:Warsaw, Russia:Moscow, Ukraine:Kiev, Norway:Oslo,
        Sweden:Stockholm, Finland:Helsinki, Denmark:Copenhagen, Ireland:Dublin, England:London,
        Scotland:Edinburgh, Wales:Cardiff, Belgium:Brussels, Hungary:Budapest, Romania:Bucharest,
        Bulgaria:Sofia, Serbia:Belgrade, Croatia:Zagreb, Turkey:Ankara, Egypt:Cairo,
        Libya:Tripoli, Kenya:Nairobi, Ethiopia:Addis Ababa, Somalia:Mogadishu, Ghana:Accra,
        Nigeria:Abuja, Senegal:Dakar, Uganda:Kampala, Sudan:Khartoum, Iran:Tehran, Iraq:Baghdad,
        Syria:Damascus, Lebanon:Beirut, Jordan:Amman, Saudi Arabia:Riyadh, Qatar:Doha,
        Afghanistan:Kabul, Pakistan:Islamabad, India:New Delhi, Nepal:Kathmandu,
        Bangladesh:Dhaka, China:Beijing, Japan:Tokyo, South Korea:Seoul, North Korea:Pyongyang,
        Thailand:Bangkok, Vietnam:Hanoi, the Philippines:Manila, Malaysia:Kuala Lumpur,
        Australia:Canberra, New Zealand:Wellington, Canada:Ottawa, Cuba:Havana, Peru:Lima,
        Chile:Santiago, Argentina:Buenos Aires, Venezuela:Caracas, Colombia:Bogota,
        Ecuador:Quito, Uruguay:Montevideo, Iceland:Reykjavik, Latvia:Riga, Estonia:Tallinn,
        Belarus:Minsk""",
    (
        "On any map of America, the city of {} lies in the state of",
        "Americans know that {} is a city in the state of",
    ): """
        Chicago:Illinois, Houston:Texas, Dallas:Texas, Miami:Florida, Orlando:Florida,
        Seattle:Washington, Denver:Colorado, Boston:Massachusetts, Detroit:Michigan,
        Atlanta:Georgia, Phoenix:Arizona, Tucson:Arizona, Las Vegas:Nevada, Reno:Nevada,
        Los Angeles:California, San Diego:California, Philadelphia:Pennsylvania,
        Pittsburgh:Pennsylvania, Cleveland:Ohio, Cincinnati:Ohio, Nashville:Tennessee,
        Memphis:Tennessee, Baltimore:Maryland, Milwaukee:Wisconsin, Minneapolis:Minnesota,
        New Orleans:Louisiana, Honolulu:Hawaii, Anchorage:Alaska, Boise:Idaho, Omaha:Nebraska,
        Tulsa:Oklahoma, Wichita:Kansas, Louisville:Kentucky, Indianapolis:Indiana,
        Albuquerque:New Mexico, Salt Lake City:Utah, Des Moines:Iowa, Hartford:Connecticut,
        Little Rock:Arkansas, Buffalo:New York""",
    (
        "The language that most people speak at home in {} is",
        "Children who grow up in {} usually learn to speak",
    ): """
        France:French, Germany:German, Italy:Italian, Spain:Spanish, Mexico:Spanish,
        Brazil:Portuguese, Russia:Russian, Japan:Japanese, China:Chinese, Poland:Polish,
        Sweden:Swedish, Norway:Norwegian, Denmark:Danish, Finland:Finnish, Greece:Greek,
        Turkey:Turkish, Egypt:Arabic, Israel:Hebrew, Iran:Persian, Thailand:Thai,
        Vietnam:Vietnamese, Hungary:Hungarian, Romania:Romanian, Austria:German,
        Australia:English, Argentina:Spanish, the Netherlands:Dutch, South Korea:Korean,
        Iceland:Icelandic, Bulgaria:Bulgarian""",
    (
        "Any dictionary will tell you that the opposite of {} is",
        "Children learn early that the opposite of {} is",
    ): """
        hot:cold, big:small, fast:slow, light:dark, up:down, left:right, good:bad, happy:sad,
        rich:poor, old:young, wet:dry, hard:soft, high:low, long:short, strong:weak, open:closed,
        early:late, full:empty, true:false, love:hate, day:night, war:peace, north:south,
        east:west, black:white, thick:thin, clean:dirty, loud:quiet, first:last, buy:sell""",
    (
        "Most readers know that {} was written by",
        "In any library you will find {}, a famous work by",
    ): """
        Hamlet:William Shakespeare, Oliver Twist:Charles Dickens,
        Pride and Prejudice:Jane Austen, War and Peace:Leo Tolstoy, Animal Farm:George Orwell,
        Moby Dick:Herman Melville, Tom Sawyer:Mark Twain, Dracula:Bram Stoker,
        Frankenstein:Mary Shelley, Ulysses:James Joyce, The Iliad:Homer, The Republic:Plato,
        Das Kapital:Karl Marx, On the Origin of Species:Charles Darwin,
        Paradise Lost:John Milton, The Great Gatsby:Scott Fitzgerald, Don Quixote:Cervantes,
        The Divine Comedy:Dante, Faust:Goethe, Les Miserables:Victor Hugo, The Trial:Franz Kafka,
        Alice in Wonderland:Lewis Carroll, Treasure Island:Robert Louis Stevenson,
        The Raven:Edgar Allan Poe, Jane Eyre:Charlotte Bronte, The Hobbit:Tolkien,
        Brave New World:Aldous Huxley, Lolita:Vladimir Nabokov, Candide:Voltaire,
        Robinson Crusoe:Daniel Defoe""",
}


def sentences(random: np.random.Generator) -> list[tuple[str, str, bool]]:
    """Each sentence's lead, its ending, and whether it is true.

    A false one has another subject's answer.
    """
    made = []
    for leads, table in _KINDS.items():
        facts = [fact.strip().split(":") for fact in table.split(",")]
        for subject, answer in facts:
            wrong = random.choice([other for _, other in facts if other != answer])
            for lead, ending in zip(random.permutation(leads), (answer, wrong), strict=True):
                made.append((str(lead).format(subject), f" {ending}.", ending == answer))
    return made
