"""The errors that qiattn raises on purpose. The command line prints each as one line."""


class QiattnError(Exception):
    """Base of every error below."""


class InputError(QiattnError, ValueError):
    """A setting, an array or a model that cannot be used as given."""


class DeviceError(QiattnError, RuntimeError):
    """A backend that is closed, does not answer, or answers wrongly."""


class MissingToolError(QiattnError, RuntimeError):
    """A program or an optional package that is absent or too old."""
