"""`gpuplug gpu-check`: checks discovery and the CDI spec against a real GPU."""
