"""The mathematics of fitting: mergeable statistics, the GRIC mask and calibration. NumPy only."""
