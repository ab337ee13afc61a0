from twinmoe._cli import main

raise SystemExit(main())
