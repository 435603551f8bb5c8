"""Errors that a user can act on. The command line prints these without a traceback."""


class DataModulesError(Exception):
    """A fault in the user's settings, data or installation. The message names the cause and the remedy."""


class ConfigError(DataModulesError, ValueError):
    """Settings that cannot work, or a checkpoint that does not fit them."""


class DataError(DataModulesError, ValueError):
    """A file that cannot be read, or is not what its dataset needs."""


class MissingDataError(DataError, FileNotFoundError):
    """A file or folder that is not there."""


class MissingDependencyError(DataModulesError, ImportError):
    """An optional package that is not installed."""
