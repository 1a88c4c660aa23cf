"""Calls the tensor models of any Triton server over gRPC, from asyncio."""

from __future__ import annotations

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from rankline_contract.arrays import Arrays
from rankline_contract.errors import ServingError

from .datatypes import DATATYPES, DTYPES


class TensorClient:
    def __init__(self, url: str) -> None:
        self._channel = grpc.aio.insecure_channel(url, [("grpc.max_receive_message_length", -1)])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def infer(self, model: str, inputs: Arrays, timeout: float | None = None) -> Arrays:
        request = service_pb2.ModelInferRequest(model_name=model)
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        try:
            reply = await self._stub.ModelInfer(request, timeout=timeout)
        except grpc.RpcError as error:
            raise ServingError(f"Triton could not run '{model}': {error.details()}") from error
        return {
            output.name: np.frombuffer(content, DTYPES[output.datatype]).reshape(output.shape)
            for output, content in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }

    async def is_ready(self, model: str) -> bool:
        try:
            reply = await self._stub.ModelReady(
                service_pb2.ModelReadyRequest(name=model), timeout=5
            )
        except grpc.RpcError:
            return False
        return reply.ready

    async def close(self) -> None:
        await self._channel.close()
