"""What the lowering of an op is written with: values that fold or build IR, and the table of ops."""
