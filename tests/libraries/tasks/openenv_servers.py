"""Three OpenEnv servers on loopback: of text, of typed actions and of tools. It prints the URL."""

import socket
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    text: str


class Step(Action):
    way: Literal["left", "right"]


class Seen(Observation):
    text: str


class Echo(Environment):
    """It pays a point for each character, over two turns, and takes one session at a time."""

    state = State()

    def reset(self, seed=None, episode_id=None, greeting="Hello", **more):
        self.turns = 0
        return Seen(text=f"{greeting} {seed}", metadata={"secret": 1})

    def step(self, action, timeout_s=None, **more):
        self.turns += 1
        return Seen(text="More", reward=len(action.text), done=self.turns == 2)


class Corridor(Environment):
    """It never ends."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **more):
        return Seen(text="A corridor")

    def step(self, action, timeout_s=None, **more):
        return Seen(text="On", reward=float(action.way == "right"))


class Doors(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("doors")

        @tools.tool
        def open(door: str) -> str:
            """Opens a door."""
            return f"opened {door}"

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **more):
        return Seen(text="LR"[seed % 2])

    async def step_async(self, action, timeout_s=None, **more):
        seen = await super().step_async(action, timeout_s, **more)
        if isinstance(action, CallToolAction):
            seen.reward, seen.done = float(action.arguments == {"door": "L"}), True
        return seen

    def _step_impl(self, action, timeout_s=None, **more):
        raise ValueError("only tools act here")


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/echo", create_app(Echo, Say, Seen))
    app.mount("/corridor", create_app(Corridor, Step, Seen, max_concurrent_envs=16))
    app.mount(
        "/doors", create_app(Doors, CallToolAction, CallToolObservation, max_concurrent_envs=16)
    )
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
