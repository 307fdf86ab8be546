"""The engines by name. Whatever differs between them, ask the class."""

from eftdist.config.exchanges import EXCHANGES
from eftdist.config.settings import Settings
from eftdist.engines.base import Backend
from eftdist.engines.elastic import ElasticEngine
from eftdist.engines.local import LocalEngine
from eftdist.engines.sharded import ShardedEngine
from eftdist.engines.zero import ZeroEngine

ENGINES: dict[str, type[Backend]] = {"accelerate": ShardedEngine, "deepspeed": ZeroEngine}


def engine_class(settings: Settings) -> type[Backend]:
    if EXCHANGES[settings.exchange].synchronous:
        return ENGINES[settings.engine]
    return ElasticEngine if settings.min_nodes else LocalEngine
