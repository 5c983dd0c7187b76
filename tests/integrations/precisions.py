"""Models and optimizers of unusual precision, for the Trainer's and Lightning's tests."""

import torch


class MasterWeights(torch.optim.AdamW):
    """Steps fp32 copies of bf16 parameters, which no module holds."""

    def __init__(self, parameters):
        self.low = list(parameters)
        self.masters = [parameter.detach().float() for parameter in self.low]
        super().__init__(self.masters, lr=0.01)

    def zero_grad(self, set_to_none=True):
        for parameter in self.low:
            parameter.grad = None

    def step(self, closure=None):
        loss = closure and closure()
        for master, parameter in zip(self.masters, self.low, strict=True):
            master.grad = parameter.grad.float()
        super().step()
        for master, parameter in zip(self.masters, self.low, strict=True):
            parameter.data.copy_(master)
        return loss


def eight_bit_adamw(parameters):
    """Only parameters of 4096 elements or more get quantized state."""
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")  # Compiling its step takes far longer than the test.
    return AdamW8bit(parameters, lr=0.01)


def with_qlora(model, names):
    """Its linear layers of these names in 4 bits, each with a LoRA adapter."""
    from bitsandbytes.nn import Linear4bit
    from peft import LoraConfig, get_peft_model

    for name in names:
        old = model.get_submodule(name)
        new = Linear4bit(old.in_features, old.out_features, compute_dtype=torch.float32, quant_type="nf4")
        model.set_submodule(name, new.to("cpu"))
    model.is_loaded_in_4bit = True
    return get_peft_model(model, LoraConfig(r=2, target_modules=names))
