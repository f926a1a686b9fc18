"""Host code that any GPU driver uses. It knows no driver's API and no shading language.

A GPU back end subclasses `backend.GpuBackend`, and supplies a `driver.Driver` and a lowering from
ops to jobs. Step tables, submission, bursts, the expert cache and the checks come from here.
"""
