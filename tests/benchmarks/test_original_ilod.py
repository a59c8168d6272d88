import tiny
from benchmarks.original_ilod import main


def test_it_prints_recall_and_times(scenes, tmp_path, capsys):
    file = tiny.protocol_file(tmp_path, scenes, {"ILOD.PROPOSALS.COUNT": 20})
    main([str(scenes), "--config-file", file, "--timed", "1", "--rounds", "1"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["paper", "n/a", "1396.7", "109.5", "12.8"] in lines
    [ours] = [line for line in lines if line[:1] == ["ours"]]
    assert all(float(value) > 0 for value in ours[1:])
