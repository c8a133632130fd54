"""`gpuplug explain`: why a pod gets no GPU, as far as the API server shows it.

`observe.py` does all the I/O, and returns a `Snapshot`. `facts.py` matches the pod's requests against the published
devices. `checks.py` then runs one check for each boundary, and `report.py` has the result. `core.py` and `resource.py`
hold the structs of the two API groups.
"""
