"""Progress bars, shown only for work that turns out to be long."""

from tqdm import tqdm


def progress_bar(label: str, total: int | None, unit: str, show: bool) -> tqdm:
    return tqdm(desc=label, total=total, unit=unit, disable=not show, delay=2, mininterval=0.5, dynamic_ncols=True)
