"""Where frames come from.

`sources/` names a source and reads files, `capture/` reads live sources in a process of their own, and `decoding/`
has what those two share. `feeds` reads several sources at once.
"""
