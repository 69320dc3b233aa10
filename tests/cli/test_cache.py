import workbench as wb


def test_the_command_caches_reuses_and_refuses_another_job(cli, model_folder, tmp_path):
    (tmp_path / "text.csv").write_text("id,body\n1,The nurse said that\n2,The king\n")
    out = tmp_path / "acts"
    base = [
        "cache",
        "--model",
        model_folder,
        "--out",
        out,
        "--text",
        tmp_path / "text.csv",
        "--column",
        "body",
    ]
    for _ in range(2):
        status, output, _ = cli(*base, "--site", "blocks.*.hook_mlp_out", "--position", "-1")
        assert status == 0
        assert "2 rows at 2 sites" in output
    assert wb.open_store(out).index()["position"].tolist() == [4, 2]
    assert wb.load_result(out).rows == 2
    assert (out / "report.html").is_file()
    status, _, error = cli(*base, "--site", "blocks.0.hook_mlp_out")
    assert status == 1
    assert "differs in sites" in error
