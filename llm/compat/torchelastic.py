"""The one use of torchelastic's private names."""

from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler


def live_node_ranks(handler: DynamicRendezvousHandler) -> set[int]:
    """The ranks of this round's nodes whose heartbeats still arrive. It is empty if this node has been given up.

    The handler drops silent nodes from its state, but has no method that tells. torchrun's agent therefore never
    learns of a machine that vanishes.
    """
    handler.num_nodes_waiting()  # fetches the state
    with handler._heartbeat_lock:
        state = handler._state_holder.state
        if not state.complete or handler._this_node not in state.participants:
            return set()
        return set(state.participants.values())
