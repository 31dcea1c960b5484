# The public names of jaxdp.tasks.
from jaxdp.tasks.classification import Classification as Classification
from jaxdp.tasks.losses import cross_entropy as cross_entropy
from jaxdp.tasks.next_token import NextToken as NextToken
from jaxdp.tasks.regression import Regression as Regression
