"""The commands' side of a hold: ask for it, wait for it and end it, on the node or from afar. Start with `store.py`."""
