from benchmarks.faults import main


def test_killed_protocols_resume_to_the_same_weights(capsys):
    main(["--kills", "2", "--seed", "0"])
    assert capsys.readouterr().out.count("same weights") == 2
