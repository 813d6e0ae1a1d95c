"""A user's subclasses, whose stored settings omit the arguments that they inherit or pass by themselves."""

from data.write_format1 import AGENT

from metacog.tasks import Classifier, Continual, MultiAgent, SingleAgent


class ForwardingAgent(SingleAgent):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class FixedAgent(SingleAgent):
    def __init__(self):
        super().__init__(**AGENT)


class PositionalContinual(Continual):
    def __init__(self, envs, setting, frames, **arguments):
        super().__init__(envs, setting, frames, **arguments)


class InheritingContinual(Continual):
    pass


class ForwardingTeam(MultiAgent):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class ForwardingClassifier(Classifier):
    def __init__(self, **arguments):
        super().__init__(**arguments)
