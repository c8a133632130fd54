"""`gpuplug gpu-check`: what the simulation cannot show, tried on a real GPU."""
