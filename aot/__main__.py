from aot.commands.main import main

raise SystemExit(main())
