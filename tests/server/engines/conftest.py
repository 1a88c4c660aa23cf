import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from rankline_training.recommender.config import Split
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.data.split import split


@pytest.fixture(scope="session")
def held_out(retail_log):
    """Each test customer's id, the time of the last basket, and what it held."""
    data = build_dataset(retail_log)
    _, test = split(data, Split())
    return [
        (
            data.user_ids[user],
            int(data.times[start]),
            {data.item_ids[i] for i in data.items[start:end]},
        )
        for user, start, end in zip(test.users, test.target_starts, test.target_ends, strict=True)
    ]


@pytest.fixture(scope="session")
def grpc_inputs():
    """Builds the inputs of `recommend` with nothing but tritonclient."""
    dtypes = {"times": np.int64, "time": np.int64, "k": np.int32, "exclude_seen": np.bool_}

    def build(**tensors):
        inputs = []
        for name, rows in tensors.items():
            array = np.array(rows, dtypes.get(name, object))
            inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    return build
