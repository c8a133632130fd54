"""`gpuplug support-bundle`: one archive for a bug report, with no key, token or hold variable in it.

Three things keep secrets out:

1. Only what `documents.py` and `logs.py` name is read. No folder is copied whole, and no link in one is followed.
2. A stored file is parsed, and written again without its variables. One that cannot be parsed is left out, because
   nothing tells where its variables are.
3. Every remaining text loses what it quotes from a secret's file, and every secret that the node knows (`secrets.py`).

`collect.py` puts the parts together, and `archive.py` makes them fit a size.
"""
