"""Calls a kernel of the installed aot_kernels wheel, and says which target ran it."""

import aot_kernels
import numpy as np

x = np.array([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]], dtype=np.float32)
print(f"softmax on {aot_kernels.runtime.info()['cpu']}:\n{aot_kernels.softmax(x)}")
