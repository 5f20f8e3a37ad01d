"""What a run gives: the chains, their diagnostics and verdict, the evidence and predictions."""
