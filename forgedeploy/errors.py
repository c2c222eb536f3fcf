"""This module defines the exceptions that forgedeploy raises. Each message names a cause and a remedy."""


class ForgedeployError(Exception):
    """A check failed or an input is unusable. The CLI exits with status 1."""


class UsageError(ForgedeployError, ValueError):
    """An argument or option is invalid. The CLI exits with status 2."""


class ImageError(ForgedeployError):
    """An image or mask cannot be read."""


class ImageTooLargeError(ImageError):
    """An image exceeds the limit on pixels, dimensions, pages or bytes."""


class NotAnImageError(ImageError):
    """A file is not in a supported image format."""


class DataError(ForgedeployError):
    """A dataset is invalid or unreadable."""


class ArtefactError(ForgedeployError):
    """A checkpoint or bundle is missing, corrupt or from a newer release."""


class BackendError(ForgedeployError):
    """A runtime is unavailable on this machine, or produced an unreliable output."""


class InvalidOutputError(BackendError):
    """A runtime's output contained NaN or did not match the golden samples."""


class GpuMemoryError(BackendError):
    """The GPU is out of memory. The condition may be transient."""


class TrainingError(ForgedeployError):
    """Training cannot start or continue."""
