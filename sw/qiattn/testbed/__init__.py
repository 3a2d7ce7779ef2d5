"""The latency testbed: workloads, measurements, projections and reports."""
