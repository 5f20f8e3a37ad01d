"""Step 3: the result, the questions that it answers, and the results that are made from it."""
