"""What all packages share: inputs, users' functions, execution, pytrees, files and reports."""
