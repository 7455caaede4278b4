"""Heavy networks through the public calls: on a CPU, and on a CPU that poses as a GPU."""

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.circuit.building import build_circuit
from jaxshield.engine.kernels import rowwise
from jaxshield.engine.kernels.possible import possible_by_row, supports_of
from jaxshield.engine.runtime import compiled, cores, programs, solver
from jaxshield.engine.runtime.machine import Machine
from jaxshield.engine.runtime.solver import forget, solvers
from jaxshield.engine.types import Rows
from tests import oracle

TOO_LITTLE = 70_000  # Bytes: a case with seven causes needs more.


@pytest.fixture(autouse=True)
def everything_is_heavy(monkeypatch):
    """Networks small enough to enumerate take the routes of those too large for a circuit."""
    forget()
    monkeypatch.setattr(cores, "_HEAVY_CORE", 0)
    monkeypatch.setattr(cores, "_HEAVY_STEP", 40)
    monkeypatch.setattr(cores, "_CIRCUIT_SHARE", 0.5)
    monkeypatch.setattr(rowwise, "_WORKSPACES", ((12, 40), (8, 60)))

    def build(plan, budget, core):
        return build_circuit(plan, budget if core or plan.tree.cost < 300 else 0, core)

    monkeypatch.setattr(solver, "build_circuit", build)
    yield
    forget()


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    if request.param == "gpu":
        posing = {"platform": "gpu", "device_memory": 2**26}
        monkeypatch.setattr(Machine, "on", lambda self, *_, **__: self._replace(**posing))
        monkeypatch.setattr(compiled, "local_devices", lambda _: jax.local_devices(backend="cpu"))
        monkeypatch.setattr(programs, "on_cpu", lambda: False)
        monkeypatch.setattr(programs, "_FEWEST_PINNED", 0)
    return "row by row" if request.param == "cpu" else "as dense contractions"


@pytest.fixture
def routes(caplog):
    caplog.set_level("DEBUG", "jaxshield")
    return lambda: [message for message in caplog.messages if " rows: " in message]


def layers(seed=0, causes=5):
    """Signs of two states, each with three causes of three states. The signs' tables have zeros."""
    rng, states = np.random.default_rng(seed), ["s0", "s1", "s2"]
    nodes = [js.Node(f"N{i}", states, table=rng.dirichlet(np.ones(3))) for i in range(causes)]
    for i in range(causes):
        parents = [f"N{(i + step) % causes}" for step in (0, 1, 3)]
        first = np.clip(rng.uniform(-0.4, 1.4, (3, 3, 3)), 0, 1)
        nodes.append(js.Node(f"S{i}", states[:2], parents, np.stack([first, 1 - first], axis=-1)))
    return js.Network(nodes)


def table_of(net, rows=50):
    """The share of blanks goes from none to all, so that rows differ in the memory they need."""
    codes = np.array(js.sample(net, rows).codes)
    codes[np.random.default_rng(0).random(codes.shape) < np.linspace(0, 1, rows)[:, None]] = -1
    cases = [{n: f"s{c}" for n, c in zip(net.names, row, strict=True) if c >= 0} for row in codes]
    return js.Cases(net.names, codes), [oracle.posterior(net, case) for case in cases]


def weighted_signs(net):
    """A likelihood on each sign, and the joint table times those."""
    case, table = {f"S{i}": js.Likelihood([1, 0.2]) for i in range(7)}, oracle.joint(net)
    for name in case:
        table = table * oracle.spread(net, [name], np.array([1, 0.2]))
    return case, table


def check_marginals(net, packed, log_evidence, expected):
    exact = [np.concatenate([oracle.project(net, t, [n]) for n in net.names]) for t, _ in expected]
    np.testing.assert_allclose(packed, exact, atol=1e-9)
    np.testing.assert_allclose(log_evidence, [log for _, log in expected], atol=1e-9)


def test_marginals(device, routes):
    net = layers()
    cases, expected = table_of(net)
    found = js.marginals(net, cases, backend="jax")
    assert device in routes()[-1]
    check_marginals(net, found.packed, found.log_evidence, expected)


def test_two_heavy_parts(device, routes):
    halves = [layers(seed, causes=4) for seed in (0, 1)]
    second = [
        js.Node(f"{x.name}'", x.states, [f"{p}'" for p in x.parents], x.table)
        for x in halves[1].nodes
    ]
    net = js.Network([*halves[0].nodes, *second])
    (cases, expected), (others, more) = (table_of(half, 10) for half in halves)
    found = js.marginals(
        net, js.Cases(net.names, np.hstack([cases.codes, others.codes])), backend="jax"
    )
    assert device in routes()[-1]
    first, rest = np.hsplit(found.packed, 2)
    check_marginals(halves[0], first, found.log_evidence - [log for _, log in more], expected)
    check_marginals(halves[1], rest, found.log_evidence - [log for _, log in expected], more)


def test_each_row_rules_out_the_states_that_no_entry_supports():
    """A = B, B = C, and in each row C has at most one state. Only a sweep back prunes A."""
    same, given = np.eye(3).reshape(9, 1).repeat(5, axis=1), np.eye(3, 5)
    supports = supports_of([[0, 1], [1, 2], [2]], np.array([3, 3, 3]))
    with jax.enable_x64(True):
        live = jax.numpy.array([True, False, True, True, True])
        words = possible_by_row(supports, np.vstack([same, same, given]), live, 9)
    assert words.tolist() == [0b001, 0, 0b100] * 3


def test_rows_that_observe_more_are_expected_to_take_less():
    net = layers()
    codes = np.array(js.sample(net, 20).codes)
    js.plan(net, js.Cases(net.names, np.where(np.eye(20, 10), -1, codes)))
    known, plan = cores.Cores(), solvers()[-1].planner.plans.values()[-1]
    core = known.of(plan, True, 1e9, 1e9)
    shares = [known.share(core, Rows(tuple(range(10)), x)) for x in (codes, 0 * codes - 1)]
    assert shares == [pytest.approx(len(core.steps) / core.cost), 1]
    assert shares[0] < known.share(core, None) < 1


def test_products_of_matrices_stay_with_numpy(routes):
    states = list(range(120))
    tables = np.random.default_rng(0).random((3, 120, 120))
    pairs = zip(["AB", "BC", "CA"], tables, strict=True)
    net = js.MarkovNetwork(dict.fromkeys("ABC", states), [(list(x), table) for x, table in pairs])
    query = jax.jit(lambda codes: js.marginals(net, js.Cases(net.names, codes))["A"])
    found = query(np.full((2, 3), -1))
    assert "NumPy" in routes()[0]
    exact = np.einsum("ab,bc,ca->a", *tables, optimize=True)
    np.testing.assert_allclose(found[1], exact / exact.sum(), rtol=1e-5)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_compiled_code_on_a_gpu_yields_to_a_memory_limit(device, routes):
    net = layers(causes=7)
    cases = js.Cases(net.names, np.where(np.eye(14), -1, js.sample(net, 14).codes))
    for limit in None, TOO_LITTLE:
        js.marginals(net, cases, backend="jax", memory_limit=limit)
    assert "slices" in routes()[-1]


def test_an_impossible_row_leaves_the_others_right(device, routes):
    net = layers(1)
    cases, expected = table_of(net, 20)
    codes = np.array(cases.codes)
    codes[3] = np.argwhere(oracle.joint(net) == 0)[0]
    found = js.marginals(net, js.Cases(net.names, codes), backend="jax", impossible="nan")
    assert device in routes()[-1] and np.isnan(found.packed[3]).all()
    kept = np.arange(20) != 3
    check_marginals(net, found.packed[kept], found.log_evidence[kept], expected[:3] + expected[4:])


def test_the_gradient_under_jit_is_the_expected_counts(device, routes, optimised):
    net = layers()
    cases, expected = table_of(net)

    def total(logits, cases):
        return js.log_evidence(js.from_logits(net, logits), cases).sum()

    with jax.enable_x64(True):
        lowered = jax.jit(jax.grad(total)).lower(js.to_logits(net), cases)
        slopes = lowered.compile()(js.to_logits(net), cases)
    assert device in routes()[-1] and "callback" not in lowered.as_text()
    for node in net.nodes:
        counts = sum(oracle.project(net, t, [*node.parents, node.name]) for t, _ in expected)
        exact = counts - counts.sum(axis=-1, keepdims=True) * node.table
        np.testing.assert_allclose(slopes[node.name], exact, atol=1e-9)


def test_the_gradient_by_a_weight_of_zero(device):
    """Rows skip the states that a zero rules out, on which this derivative depends."""
    net = layers()
    prior = oracle.marginals(net)["N0"]
    given = {node.name: js.Likelihood(np.ones(len(node.states))) for node in net.nodes[1:]}

    def mass(weights):
        return js.log_evidence(net, {"N0": js.Likelihood(weights), **given})

    with jax.enable_x64(True):
        slopes = jax.grad(mass)(np.array([0.0, 1, 0]))
    np.testing.assert_allclose(slopes, prior / prior[1], atol=1e-9)


def test_rows_that_underflow_under_jit(device, routes, optimised):
    net = layers()
    cases, expected = table_of(net, 12)
    # A likelihood is tiny on the one state that the row leaves, which changes no belief.
    codes = np.array(cases.codes)
    logs = np.where(np.arange(3) == codes[:, :5, None], -900.0, 0)

    def query(logs):
        given = {net.names[i]: js.Likelihood(log=logs[:, i]) for i in range(5)}
        found = js.marginals(net, js.Cases(net.names, codes, likelihoods=given))
        return found.packed, found.log_evidence

    with jax.enable_x64(True):
        packed, log_evidence = map(np.asarray, jax.jit(query)(logs))
    assert device in routes()[-1]
    check_marginals(net, packed, log_evidence - logs.sum(axis=(1, 2)), expected)


def test_em(device, routes):
    net = layers()
    cases, expected = table_of(net)
    fitted = js.fit(net, cases, method="em", max_iterations=1, backend="jax").network
    assert any(device in route for route in routes() if "derivatives" in route)
    counts = sum(oracle.project(net, table, ["N0"]) for table, _ in expected)
    np.testing.assert_allclose(fitted["N0"].table, counts / counts.sum(), atol=1e-9)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("limit", [None, TOO_LITTLE])
class TestOnAGpu:
    def check_route(self, route, limit):
        assert "as dense contractions" in route and ("slices" in route) == bool(limit)

    def test_marginals(self, device, routes, limit):
        net = layers(causes=7)
        cases, expected = table_of(net, 9)
        found = js.marginals(net, cases, backend="jax", memory_limit=limit)
        self.check_route(routes()[-1], limit)
        check_marginals(net, found.packed, found.log_evidence, expected)
        assert all(x.setup.bytes <= (limit or 2**26) for x in solvers()[-1].usage.compiled.values())

    def test_best_states(self, device, routes, limit):
        net = layers(causes=7)
        cases, expected = table_of(net, 9)
        best = js.most_probable(net, cases, backend="jax", memory_limit=limit)
        self.check_route(next(route for route in routes() if route.startswith("max")), limit)
        for codes, (table, _) in zip(best.codes, expected, strict=True):
            assert table[tuple(codes)] == pytest.approx(table.max())

    @pytest.mark.parametrize("asked", [["Coin"], [f"N{i}" for i in range(7)]])
    def test_best_states_of_some_nodes(self, device, routes, limit, asked):
        """The core only sums if the coin is asked for, and does both if the causes are."""
        net = js.Network([*layers(causes=7).nodes, js.Node("Coin", ["s0", "s1"], table=[0.4, 0.6])])
        case, table = weighted_signs(net)
        best = js.most_probable(net, case, nodes=asked, backend="jax", memory_limit=limit)
        self.check_route(next(route for route in routes() if route.startswith("max")), limit)
        exact = oracle.project(net, table, asked)
        assert exact[tuple(best.codes)] == pytest.approx(exact.max())
        assert best.log_probability == pytest.approx(np.log(exact.max()))

    def test_samples(self, device, routes, limit):
        net, draws = layers(causes=7), 600
        case, table = weighted_signs(net)
        codes = js.sample(net, draws, case, backend="jax", memory_limit=limit).codes
        self.check_route(next(route for route in routes() if route.startswith("sample")), limit)
        assert (table[tuple(codes.T)] > 0).all()
        for i, name in enumerate(net.names):
            exact = oracle.project(net, table, [name]) / table.sum()
            found = np.bincount(codes[:, i], minlength=len(exact)) / draws
            assert (abs(found - exact) <= 4.5 * np.sqrt(exact * (1 - exact) / draws) + 1e-9).all()


@pytest.mark.parametrize("query", [js.marginals, js.most_probable])
def test_a_program_for_cuda_has_no_call_to_the_host(query, routes):
    net = layers(causes=7)
    cases = js.sample(net, 9)

    def answer(codes):
        found = query(net, js.Cases(net.names, codes), memory_limit=TOO_LITTLE)
        return found.packed if query is js.marginals else found.codes

    lowered = jax.jit(answer).trace(np.array(cases.codes)).lower(lowering_platforms=("cuda",))
    assert "slices" in routes()[0] and "custom_call" not in lowered.as_text()
