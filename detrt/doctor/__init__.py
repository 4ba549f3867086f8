"""Reports on the machine, and tests its GPU. This must work where little else does, so imports are made late."""
