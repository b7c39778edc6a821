"""What both backends compile with: values that emit LLVM IR, and the disk cache."""
