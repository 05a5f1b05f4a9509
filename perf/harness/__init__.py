"""The benchmark behind `perf/run`: `rows` measures, `results` holds what was measured, and `report` judges it."""
