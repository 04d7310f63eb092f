"""Computing acceptance and speed figures from replies and timings."""
