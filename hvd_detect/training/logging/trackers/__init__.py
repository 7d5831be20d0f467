"""MLflow and Weights & Biases. Each gets a process of its own, which follows the run's files.

So a tracker that is slow, down or stuck holds up neither a step nor the job's end, and what it has
missed is sent when it is back.
"""
