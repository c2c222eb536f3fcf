"""A test double of ONNX Runtime's CUDA provider: the real library on the CPU, with that provider's failure modes."""

from forgedeploy.utils.telemetry import import_onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"


def install(machine, patch):
    """Replace InferenceSession with a double that records its CUDA options and batch sizes in `machine.sessions`."""
    ort = import_onnxruntime()
    machine.sessions = []

    class Session(ort.InferenceSession):
        def __init__(self, model, options=None, providers=(), **kwargs):
            self.cuda_options = next((provider[1] for provider in providers if provider[0] == CUDA_PROVIDER), None)
            self.batch_sizes = set()
            if self.cuda_options is not None:
                machine.sessions.append((self.cuda_options, self.batch_sizes))
                if machine.inject_fault("no CUDA provider"):
                    self.cuda_options = None
                    if kwargs.get("enable_fallback", True):
                        print("*************** EP Error ***************")
            super().__init__(model, options, ["CPUExecutionProvider"], **kwargs)

        def get_providers(self):
            return [CUDA_PROVIDER] * (self.cuda_options is not None) + ["CPUExecutionProvider"]

        def run(self, output_names, input_feed):
            if self.cuda_options is not None:
                self.batch_sizes.add(len(input_feed["images"]))
                if machine.inject_fault("no cuDNN"):
                    raise RuntimeError("CUDNN failure 1002: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED")
            return super().run(output_names, input_feed)

    patch.setattr(ort, "InferenceSession", Session)
    patch.setattr(ort, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
