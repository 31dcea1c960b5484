# The public names of jaxdp.data.
from jaxdp.data.dataset import Dataset as Dataset
from jaxdp.data.dataset import Split as Split
from jaxdp.data.options import DataOptions as DataOptions
from jaxdp.data.records import read_records as read_records
from jaxdp.data.sources import load as load
