"""Progress bars for sampling and scoring."""

from tqdm.auto import tqdm

from .ranks import rank


def progress(description: str, total: int) -> tqdm:
    """A bar that counts replies. Only rank 0 shows it, and only once the work has taken a moment."""
    hidden = {"disable": True} if rank() else {}  # left unset on rank 0, where TQDM_DISABLE then decides
    return tqdm(
        desc=description, total=total, unit="reply", delay=2, mininterval=1, smoothing=0, leave=False, **hidden
    )
