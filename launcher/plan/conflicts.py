"""The layouts that cannot work, or have not been shown to. `auto` never takes one."""

from launcher.plan.plan import Plan


def conflict(plan: Plan) -> str | None:
    if plan.offload == "all" and plan.zero != 3:
        return (
            f"parallel.offload=all moves the weights, which ZeRO-{plan.zero} does not shard. "
            "Use parallel.zero=3 or parallel.offload=optimizer."
        )
    if plan.config.precision.fp32_storage and (plan.zero != 3 or plan.offload == "all"):
        return (
            "precision.fp32_storage: DeepSpeed can mix weight types only under ZeRO-3 without parameter offload. "
            "Use parallel.zero=3 with parallel.offload=none or optimizer, or remove it: compute stays FP32."
        )
    return _node_copy_conflict(plan) if plan.node_copy else None


def _node_copy_conflict(plan: Plan) -> str | None:
    if plan.zero != 3:
        why = f"does nothing under ZeRO-{plan.zero}, where every rank has its weights. Use parallel.zero=3, or"
    elif plan.config.cluster.nodes == 1:
        why = "does nothing on one node. Use more cluster.nodes, or"
    elif plan.gpus_per_node == 1:
        why = "with one GPU a node would put every weight on it. Use parallel.zero=2 for that, and"
    elif plan.offload == "all":
        why = "is not supported with parallel.offload=all. Use parallel.offload=optimizer, or"
    elif plan.precision == "fp8":
        why = "is not supported with precision=fp8. Use precision=bf16, or"
    else:
        return None
    return f"parallel.node_copy=true {why} set parallel.node_copy=false."
