"""Times episodes of twenty turns in a real shell against single responses of the same tokens.

The model's turns have uneven lengths, and whatever it writes is taken for a call that prints a line. The single
response samples as many tokens as all the turns together, and has the commands' output in its prompt.
"""

import copy
import random
import time
from dataclasses import replace
from functools import partial

import snugfit
from benchmarks.command import new_parser
from snugfit.sampling.episodes import Episode, Rules
from snugfit.sampling.playing import Cast, stage_for
from snugfit.sampling.responses import Response
from snugfit.sampling.sampler import SamplingSettings
from snugfit.sampling.speakers import Opening, TokenSpeaker
from snugfit.sampling.tool_calls import Call
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.sandbox import Sandbox

LIMIT = 4096


class Calling(TokenSpeaker):
    """Ends each turn after the next of `lengths` tokens, and adds a call to it."""

    def __init__(self, lengths, renderer, opening, response, sample):
        def of_fixed_length(ids, seed, _limit):
            return replace(sample(ids, seed, next(lengths)), finish_reason="stop")

        super().__init__(of_fixed_length, renderer, opening, response)

    def speak(self):
        return replace(super().speak(), calls=[Call("bash", {"command": "echo $RANDOM files were found"})])


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=32, help="the mean length of a turn")
    options = parser.parse_args()
    client = snugfit.Client(options.model, batch_size=options.episodes)
    renderer, sampler, draw = client.renderer, client.sampler, random.Random(0)
    sampler.renderer = copy.copy(renderer)
    sampler.renderer.stop_ids = ()  # Both sides then sample exactly the tokens that they are asked for.
    sampler.sample(["Warm up."], SamplingSettings(2))
    rules, settings = Rules(Toolbox(["bash"]), options.turns, 1), SamplingSettings(LIMIT, 1.0)

    responses, casts = [], []
    for number in range(options.episodes):
        question = [{"role": "user", "content": f"Find out why test {number} of this project fails, and fix it."}]
        opening = Opening(question, rules.toolbox.schemas, LIMIT, (number * LIMIT).__add__)
        lengths = iter([draw.randint(options.tokens // 2, options.tokens * 3 // 2) for _ in range(options.turns)])
        responses.append(Response(renderer.prompt_ids(question, opening.tools)))
        speaker = partial(Calling, lengths, renderer, opening, responses[-1])
        casts.append(Cast(Episode(rules, Scene({}, None, {}, Sandbox())), speaker))
    started = time.perf_counter()
    list(stage_for(sampler, settings, casts, len(responses[-1].prompt) + LIMIT).play())
    in_turns = time.perf_counter() - started
    if {cast.episode.turns for cast in casts} != {options.turns}:
        raise SystemExit("Some episodes ended early. Ask for fewer tokens.")

    prompts = [
        one.prompt + [token for token, is_sampled in zip(one.ids, one.sampled, strict=True) if not is_sampled]
        for one in responses
    ]
    limits = [len(one.log_probs) for one in responses]
    started = time.perf_counter()
    list(sampler.as_finished(prompts, settings, range(len(prompts)), limits))
    at_once = time.perf_counter() - started
    print(f"{sum(limits):,} sampled tokens, and {sum(map(len, prompts)):,} that were read")
    print(f"{options.turns} turns: {in_turns:.1f} s. One response: {at_once:.1f} s. Ratio: {in_turns / at_once:.2f}")
