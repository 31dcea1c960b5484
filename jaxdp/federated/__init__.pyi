# The public names of jaxdp.federated.
from jaxdp.federated.asynchronous import AsynchronousSimulation as AsynchronousSimulation
from jaxdp.federated.rounds import Simulation as Simulation
from jaxdp.federated.settings import Federation as Federation
from jaxdp.federated.settings import Network as Network
from jaxdp.sampling.clients import Clients as Clients
