"""Simulates federated training, and sets each protection's model beside what it leaks."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from jaxdp.cli.common import Definer, define_run_flags, from_flags, new_folder
from jaxdp.cli.data import define_data_flags, open_data, tell_how_read
from jaxdp.cli.devices import tell_devices
from jaxdp.cli.progress import RunsBar
from jaxdp.data.form import Form
from jaxdp.errors import InputError
from jaxdp.federated.settings import CLIPPINGS, PROTECTIONS, Federation, Network

if TYPE_CHECKING:
    from jaxdp.data.dataset import Dataset

_OF_NETWORK = (*vars(Network()), "clipping")


def define_flags(define: Definer) -> None:
    define.title = "The federation"
    protections = f"One of {', '.join(PROTECTIONS)}; several, with commas; or all."
    define.text("protection", None, f"{protections} Default: central, or local_example if asynchronous.")
    define.text("model", None, "As for train, except scatternet, gan and hf:NAME. Default: linear, or lstm for text.")
    users = "Each row's user: a table's column, an .npz array, a .jsonl field, or speaker, for a play in a .txt."
    define.text("users", None, f"{users} Each user is a client.")
    define.count(
        "num_clients", None, "Deal the rows to this many clients. Default: a quarter of the rows, up to 1,000."
    )
    define.number("dirichlet", None, "Skew each client's classes, by this concentration; 0.1 is strong. Default: IID.")
    define.count("rounds", Federation.rounds, "The run's length. If asynchronous, the most messages from a client.")
    define.count("cohort_size", None, "The clients in a round. Default: a quarter of them, up to 1,000.")
    define.count("local_steps", Federation.local_steps, "A client's steps in a round: 1 is FedSGD, and more is FedAvg.")
    define.count("batch_size", Federation.batch_size, "The most rows in a client's step.")
    define.number("client_learning_rate", Federation.client_learning_rate, "For a client's steps of SGD.")
    define.choice("optimizer", None, ["sgd", "adam"], "The server's. sgd has momentum 0.9. Default: adam.")
    define.number("learning_rate", None, "The server's peak rate. Default: 0.03, or if asynchronous, by the clients.")
    define.choice("schedule", "cooldown", ["cooldown", "constant"], "cooldown takes the rate to 0 over the last fifth.")
    define.number("epsilon", None, "The ε that the run may spend. Default: 3.")
    define.number("noise_multiplier", None, "The noise in units of the clip norm, in place of --epsilon.")
    define.number("max_norm", None, "The clip norm of a client's update, or an example's gradient. Default: 0.1.")
    define.count("bits", None, "Secure sums are modulo 2 to this power. Default: 16 with noise, and 32 without.")
    define.number("dropout", Federation.dropout, "The share of each cohort that fails to report.")
    define.number("tolerated_dropout", None, "A secure sum is aborted past this share. Default: --dropout.")
    define.number("collusion", None, "The share of a cohort that may tell the server its secrets. Default: 0.")
    define.count("chunk_size", None, "Simulate this many clients at a time. Default: by the model's size.")
    define.switch("asynchronous", False, "Clients send updates at their own pace, until their budgets are spent.")
    define.choice("clipping", "example", list(CLIPPINGS), "If asynchronous, clip each example, or the whole batch.")
    define.number("latency", Network.latency, "A message's mean delay, in units of a batch's time.")
    define.number("message_loss", Network.message_loss, "The chance that a message is lost.")
    define.number("duplication", Network.duplication, "The chance that a message arrives twice.")
    define.number("stragglers", Network.stragglers, "The share of the clients that are slow.")
    define.number("slowdown", Network.slowdown, "How many times slower they are.")
    define.count("max_staleness", None, "Discard an update whose model is more broadcasts old. Default: keep all.")
    define.count("broadcast_every", None, "Updates between broadcasts. Default: the number of clients.")
    define.settings(["delta", "sampling", "secure", "private_evaluation"])
    define_data_flags(define)
    define_run_flags(define)


def run(values: flags.FlagValues) -> None:
    from jaxdp.training.settings import Settings

    federations, network = _federations(values), _network(values)
    if values.users is not None and (values.num_clients, values.dirichlet) != (None, None):
        raise InputError("The data's users are the clients. Drop --num_clients and --dirichlet, or --users.")
    server = Settings(
        values.model, "none", optimizer=values.optimizer, learning_rate=values.learning_rate, schedule=values.schedule
    )
    if result_file := _finish_stopped_run(values):
        print(f"The run in {result_file.parent} was stopped at its last step, and has now finished.", file=sys.stderr)
        print(result_file.read_text("utf-8") * values.json, end="")
        return
    folder, dataset = new_folder(values), _open_data(values, federations)

    from jaxdp.reports import federation_folder, folders
    from jaxdp.studies.clients import make_clients
    from jaxdp.studies.federation import Study
    from jaxdp.transforms.keys import secured

    clients = make_clients(dataset, values.num_clients, values.dirichlet, secured(values.seed, values.secure))
    options = values.seed, network, values.clipping, values.private_evaluation
    studies = [Study(dataset, clients, server, one, *options) for one in federations]
    given = {name: values[name].value for name in ("data", "users", "dirichlet", "validation_size", "asynchronous")}
    tell_devices()
    tell_how_read(dataset)
    with folders.claimed(folder):
        with RunsBar(len(studies)) as bar:
            runs = [study.run(bar.advance) for study in studies]
        private = {"seed": values.seed, "flags": _flags(values)} | dataset.exact_facts()
        result = federation_folder.write(
            folder, given | vars(from_flags(Form, values)), dataset.outline(), runs, private
        )
    if runs[0].metric_noise:
        exact = dataset.metric.show(runs[0].private.curve[-1]["accuracy"], 2)
        print(f"Not private: the exact {dataset.metric} is {exact}.", file=sys.stderr)
    print(f"Wrote {folder}", file=sys.stderr)
    if values.json:
        print(json.dumps(result))
        return
    for trained in runs:
        aborted = trained.traffic.get("aborted_rounds")
        quality = dataset.metric.show(trained.curve[-1]["accuracy"], 2)
        if trained.metric_noise:
            quality += f" ± {dataset.metric.show(2 * trained.metric_noise, 2)}, with noise"
        print(f"{trained.settings['protection']}: {dataset.metric} {quality}", end="")
        print(f", with {aborted:,} rounds aborted" if aborted else "")
        print(f"  Privacy: {trained.guarantee or 'none.'}")
    if len(runs) > 1:
        print("Each ε is for its own run. None covers them together.")
    print(f"Report: {folder / 'report.html'}")


def _flags(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in values if values[name].present and name not in ("out", "json")}


def _finish_stopped_run(values: flags.FlagValues) -> Path | None:
    """Its result.json, if this same command was stopped while its files left private/. It must not train again."""
    from jaxdp.reports import federation_folder, folders

    folder = Path(values.out or "").expanduser()
    if not (values.out and folders.is_publishing(folder) and federation_folder.flags_of(folder) == _flags(values)):
        return None
    with folders.claimed(folder, resumes=True):
        folders.finish_publishing(folder)
    return folder / "result.json"


def _open_data(values: flags.FlagValues, federations: list[Federation]) -> "Dataset":
    """Through a census, if one guarantee is to cover the folder."""
    federation, *others = federations
    if others or not federation.is_private:
        if values.private_evaluation:
            raise InputError("--private_evaluation is for one protection, with a guarantee. Drop it, or name only one.")
        return open_data(values, text_model="lstm")

    from jaxdp.accounting.budget import choose_delta
    from jaxdp.studies.clients import make_census
    from jaxdp.transforms.keys import secured

    def read(delta: float | None) -> "Dataset":
        chosen, key = dataclasses.replace(federation, delta=delta), secured(values.seed, values.secure)
        census = make_census(chosen, values.users is not None, key, values.private_evaluation is False)
        return open_data(values, text_model="lstm", census=census)

    dataset = read(federation.delta)
    if federation.protection == "local_example" and dataset.census and dataset.users is not None:
        # δ must suit the number of examples, which is public here, and the census took it from that of the users.
        rows = len(dataset.train.labels) + dataset.is_split_off * len(dataset.held_out.labels)
        delta = choose_delta(federation.delta, rows)
        if delta != choose_delta(federation.delta, dataset.census.count):
            return read(delta)  # nothing of the first reading is kept
    return dataset


def _federations(values: flags.FlagValues) -> list[Federation]:
    usual = "local_example" if values.asynchronous else "central"
    names = [name.strip().lower() for name in (usual if values.protection is None else values.protection).split(",")]
    if names == ["all"]:
        names = ["none", "local_example"] if values.asynchronous else list(PROTECTIONS)
    given: dict = {field.name: values[field.name].value for field in dataclasses.fields(Federation)[1:]}
    # A flag is for the protections that read it. One that none reads is kept, to be refused.
    read = {flag for name in names for flag in PROTECTIONS.get(name, ())}
    return [
        Federation(
            name,
            **{flag: value for flag, value in given.items() if flag in PROTECTIONS.get(name, ()) or flag not in read},
        )
        for name in dict.fromkeys(names)
    ]


def _network(values: flags.FlagValues) -> Network | None:
    for name in ("optimizer", "schedule") if values.asynchronous else _OF_NETWORK:
        if values[name].present:
            fix = (
                "has no effect with --asynchronous. Drop it" if values.asynchronous else "needs --asynchronous. Add it"
            )
            raise InputError(f"--{name} {fix}.")
    needs = {
        "client_learning_rate": ("--local_steps above 1", values.local_steps > 1),
        "slowdown": ("--stragglers", values.stragglers > 0),
        "clipping": ("--protection=local_example", values.protection != "none"),
    }
    for name, (need, is_met) in needs.items():
        if values[name].present and not is_met:
            raise InputError(f"--{name} has no effect without {need}. Drop it, or add that.")
    return from_flags(Network, values) if values.asynchronous else None
