"""Names a USB camera so that a reconnection finds the same one. Its index may go to another when it is replugged."""

from pathlib import Path


def lasting_name(device: str) -> str:
    """udev's link to `device` by its identity, or by its socket if cameras share one identity. Else `device`."""
    node = Path(device)
    by_id = list(node.parent.glob("v4l/by-id/*"))
    by_socket = list(node.parent.glob("v4l/by-path/*usb*"))
    # Cameras of one model with no serial number take a single link from each other.
    twins = len({link.resolve() for link in by_socket}) > len(by_id)
    links = by_socket if twins else by_id
    return next((str(link) for link in sorted(links) if link.resolve() == node), device)
