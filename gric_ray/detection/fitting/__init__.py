"""The building blocks of fitting: statistics, folds, the GRIC mask and calibration. They work on arrays only."""
