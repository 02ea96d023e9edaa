kind: csv  # logs/version_N/metrics.csv in the run, with a new N for each resume
