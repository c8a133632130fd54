"""`gpuplug explain`: why a pod gets no GPU, as far as the API server shows it.

`targets.py` and `observe.py` do all the I/O. `facts.py` matches the pod's requests against the published devices, and
`checks.py` then runs one check for each boundary. `core.py` and `resource.py` hold the API's structs.
"""
