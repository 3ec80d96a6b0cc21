"""The two machine formats, as people write them and as they get them wrong."""

import pytest

from pencil_hf.theory.turing import Machine, Step, parse_machine, read_machine

FLIP = "; $INITIAL_TAPE: 10 1\n0 0 1 r 0\n0 1 0 r 0\n0 _ _ * halt\n"


def outcome(machine):
    configuration = machine.load()
    steps = sum(1 for _ in machine.simulate(configuration))
    return steps, configuration.state, configuration.tape


@pytest.mark.parametrize("text", ["1RB1LB_1LA1RZ", " 1rb1lb_1la1rz\r\n", "; BB(2)\n\n1RB1LB_1LA--- ; six steps"])
def test_one_line(text):
    assert outcome(parse_machine(text)) == (6, "Z", "1111")


@pytest.mark.parametrize(
    "text",
    [
        "1RB 1LB 1LA 1RZ",
        "1RB1LB  1LA1RZ",
        "1RB\t1LB\n1la 1rz\n",
        "1RB 1LB_1LA ---",
        "https://bbchallenge.org/1RB1LB_1LA1RZ&status=halt",
        "bbchallenge.org/1RB1LB_1LA---?s=100",
    ],
)
def test_the_notation_as_papers_and_links_spell_it(text):
    assert parse_machine(text).rules == parse_machine("1RB1LB_1LA1RZ").rules


def test_single_steps_are_grouped_by_the_symbols_that_they_write():
    assert outcome(parse_machine("1RB 2LB 1RH 2LA 2RB 1LB"))[0] == 38
    assert outcome(parse_machine("1RB 1RH 1LB 0RC 1LC 1LA"))[0] == 21


def test_h_halts_unless_it_is_a_state():
    assert outcome(parse_machine("1RH---")) == (1, "H", "1")
    assert outcome(parse_machine("_".join(["1RH---"] * 7 + ["1RZ---"]))) == (2, "Z", "11")


@pytest.mark.parametrize(
    "text",
    [
        FLIP,
        "\ufeff" + FLIP.replace("\n", " \r\n\r\n"),
        FLIP.replace(" r ", "\tR\t").rstrip(),
        FLIP.replace("halt", "halt ! ; a breakpoint") + "0 0 1 r 0",
    ],
)
def test_morphett_as_people_save_it(tmp_path, text):
    (tmp_path / "flip.tm").write_bytes(text.encode())
    assert outcome(read_machine(tmp_path / "flip.tm")) == (3, "halt", "01_1")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("1RB1LB_1LA0LC\n1RZ1LD_1RD0RA", "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"),
        ("1RB 1LA 0LB 1RA\n2LB 3RA 1LA 1RH", "1RB1LA0LB1RA_2LB3RA1LA1RH"),
    ],
)
def test_one_machine_over_several_lines_is_not_taken_for_a_list(text, line):
    assert parse_machine(text).rules == parse_machine(line).rules


def test_the_most_specific_rule_wins():
    rules = parse_machine("* * d l halt\n* x c l *\n0 * b r 1\n0 y * * 1", tape="z").rules
    assert rules["0", "y"] == Step("1", "y", 0)
    assert rules["0", "x"] == rules["0", "z"] == Step("1", "b", 1)
    assert rules["1", "x"] == Step("1", "c", -1)
    assert rules["1", "y"] == Step("halt", "d", -1)


def test_tape_head_and_start():
    assert outcome(parse_machine(FLIP, tape="11*11")) == (3, "halt", "1100")
    assert outcome(parse_machine(FLIP, tape="")) == (1, "halt", "")
    assert outcome(parse_machine(FLIP, tape="1x")) == (2, "halt-no-rule", "0x")
    assert outcome(parse_machine("go _ 1 r halt", start="go")) == (1, "halt", "1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("; nothing", "no machine"),
        ("1RB1LB_1LA1RZ\n1RB0LB_1LA1RZ", "Line 2: .*second machine"),
        ("1RB 1LB 1LA 1RH\n; the runner-up\n1RB 0LB 1LA 1RH", "Line 3: .*second machine"),
        ("1RB 1LB 1LA", "3 steps are not 2 for each state"),
        ("https://bbchallenge.org/7410754", "does not spell its machine out"),
        *(
            (text, "no format that can be read.*1RB1LB_1LA1RZ.*Morphett")
            for text in (
                "input: '1011'\nblank: ' '",
                "name: Even\ninit: q0",
                '{"states": []}',
                "q0,0,q1,1,>",
                "<?xml ?>",
            )
        ),
        ("1RB1LB_1LA1R", "Line 1: state B has 5 characters, but state A has 6"),
        ("1RB1L_1LA1R", "Line 1: expected up to 25 states"),
        ("\n1RB1LC_1LA1RZ", "Line 2: in '1LC', the step for state A and symbol 1, 'C' is not one of the states"),
        ("1RB2LB_1LA1RZ", "'2' is not one of the symbols 0, 1"),
        ("1RB1XB_1LA1RZ", "the move must be L or R"),
        ("0 _ 1 r 0\n\n0 1 1 r", "Line 3: expected 5 fields .* found 4"),
        ("0 _ 10 r 0", "Line 1: the symbol '10' must be one character"),
        ("0 _ 1 up 0", "Line 1: the direction must be l, r or \\*"),
        ("0 _ 1 r 0\n0 _ 1 l 0", "Line 2: .* another rule on line 1"),
        ("q0 _ 1 r halt", "no rule for the start state '0'"),
        ("0 _ 1 r [SEP]", "hold no marker"),
        ("1RZ--- ; $INITIAL_TAPE: 12", "The tape holds '2'"),
        ("0 _ 1 r halt ; $INITIAL_TAPE: *1*", "more than one"),
        ("".join(f"{state} _ 1 r {state + 1}\n" for state in range(600)), "601 states"),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_machines(tmp_path, text, message):
    (tmp_path / "bad.tm").write_text(text)
    with pytest.raises(ValueError, match=f"bad.tm: .*{message}"):
        read_machine(tmp_path / "bad.tm")


def test_a_table_with_a_gap_is_refused():
    with pytest.raises(ValueError, match="no rule for state 'A' and symbol '1'"):
        Machine({("A", "0"): Step("A", "1", 1)}, "A", "0")


def test_a_huge_file_is_refused(tmp_path):
    (path := tmp_path / "huge.tm").write_text("1RB1LB_1LA1RZ" + "\n" * 2**20)
    with pytest.raises(ValueError, match="huge.tm: The file is too large"):
        read_machine(path)
