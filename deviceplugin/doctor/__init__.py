"""`gpuplug doctor`: the path from driver to container, step by step. It changes nothing."""
