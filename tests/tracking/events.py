from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read(folder):
    """TensorBoard's own reader, told to keep repeated steps."""
    return EventAccumulator(str(folder), purge_orphaned_data=False).Reload()


def scalars(folder):
    events = read(folder)
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
