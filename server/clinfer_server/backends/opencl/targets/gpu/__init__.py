"""Any GPU, in plain OpenCL C 1.2: many small work-items, whose groups share tiles in local memory."""
