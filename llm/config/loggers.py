"""The `loggers` section."""

from llm.config.base import Section


class LoggersConfig(Section):
    pass
