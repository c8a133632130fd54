"""`gpuplug uninstall`: removes what gpuplug has left on nodes, unless something still depends on it.

`cluster.py` runs where the kubeconfig is. It starts a pod (`pods.py`) on each node, which checks that node
(`obstacles.py`) and clears it (`leftovers.py`). `objects.py` removes what gpuplug has added to the API.
"""
