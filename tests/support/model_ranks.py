"""What each process does in the tests of a whole model over ranks."""

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import twinmoe.torch as tm
from twinmoe.torch._model_layers import PackedExperts


def _load_both(folder, group, **options):
    """This rank's share of the model, and all of it."""
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    options |= {"device_map": device, "batch_invariant": True}
    return [tm.from_pretrained(folder, group=g, **options) for g in (group, None)]


def _prompt(rank, model):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(2, 64, (1 + rank % 2, 3 + 4 * rank), generator=generator).to(model.device)


def _generate(model, prompt, **options):
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options
    )


def count_experts(model):
    layers = [each for each in model.modules() if isinstance(each, tm.MoeBlock | PackedExperts)]
    return {getattr(each, "block", each).experts.num_experts for each in layers}


def same_bits(rank, world, size, folder, options):
    """The first `size` ranks take part. Gives how many experts this one holds."""
    group = dist.group.WORLD if size == world else dist.new_group(list(range(size)))
    if rank >= size:
        return None
    share, whole = _load_both(folder, group, **options)
    prompt = _prompt(rank, share)
    with torch.no_grad():
        assert torch.equal(share(prompt).logits, whole(prompt).logits)
    cache = "dynamic" if share.config.model_type == "deepseek_v4" else "static"  # it has no other
    for settings in (
        {"max_new_tokens": 1 + 2 * rank},
        {"max_new_tokens": 5 - 2 * rank, "num_beams": 1 + rank},
        {"max_new_tokens": 2 + rank, "cache_implementation": cache, "disable_compile": True},
    ):
        assert torch.equal(
            _generate(share, prompt, **settings), _generate(whole, prompt, **settings)
        )
    return count_experts(share)


def one_rank_fails(rank, world, folder, bad):
    """Gives this rank's error, if the first passes `bad`. The others finish, and all can go on."""
    share, whole = _load_both(folder, dist.group.WORLD)
    prompt, error = _prompt(rank, share), None
    want = _generate(whole, prompt, max_new_tokens=3)
    options = (
        {} if rank else {key: share if value == "itself" else value for key, value in bad.items()}
    )
    try:
        assert torch.equal(_generate(share, prompt, **{"max_new_tokens": 3} | options), want)
    except ValueError as raised:
        error = str(raised)
    assert torch.equal(_generate(share, prompt, max_new_tokens=3), want)
    return error


def update_and_record(rank, world, folder, trained):
    """Gives how many generated tokens were recorded, if the model's routing can be."""
    share, _ = _load_both(folder, dist.group.WORLD, quantize="int8")
    _, whole = _load_both(trained, dist.group.WORLD, quantize="int8")
    plain = transformers.AutoModelForCausalLM.from_pretrained(trained)
    tm.update_weights(
        share, plain.state_dict() if rank else load_file(trained / "model.safetensors")
    )
    prompt = _prompt(rank, share)
    with torch.no_grad():
        assert torch.equal(share(prompt).logits, whole(prompt).logits)
    if share.config.model_type == "dots1":
        return None
    with tm.record_routing(share) as routing:
        _generate(share, prompt, max_new_tokens=1 + rank)
    return routing.ids.shape[1] - prompt.shape[1]


def adapted(rank, world, folder):
    """How far the sum of the ranks' gradients is from that of one process on all their prompts."""
    import peft

    config = {
        "target_modules": ["shared_expert.up_proj"],
        "target_parameters": ["experts.down_proj", "gate.weight"],
    }
    gradients = []
    for model in _load_both(folder, dist.group.WORLD):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config))
        model(prompt := _prompt(rank, model), labels=prompt).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
        dist.all_reduce(gradients[-1])
    return float(torch.dist(*gradients) / gradients[1].norm())


def with_first_ranks_state(rank, world, folder):
    """Gives this rank's error."""
    share, _ = _load_both(folder, dist.group.WORLD)
    states = [share.state_dict()]
    dist.broadcast_object_list(states)
    share.load_state_dict(states[0])
    try:
        _generate(share, _prompt(rank, share), max_new_tokens=2)
    except (RuntimeError, ValueError) as error:
        return str(error)


def without_others_weights(rank, world, folders):
    """Each rank's copy of the checkpoint has NaN for the experts that it should not read."""
    share = tm.from_pretrained(folders[rank], group=dist.group.WORLD)
    return count_experts(share)
