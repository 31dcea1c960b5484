"""What a run costs in privacy, for each way of drawing batches."""
